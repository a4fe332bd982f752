// The open transactions.

import { list, post } from "./api.js";
import { button, count, fill, h, quiet, table, time } from "./dom.js";

const SHOWN = 200;

function rollback({ txn, owner }) {
  const question = `Roll back this transaction of ${owner}? What it has enqueued is dropped, and what it holds comes back.`;
  const deed = () => post(`transactions/${txn}/rollback`).then(() => "Rolled back.");
  return button("Roll back", deed, { question, name: `Roll back ${txn}`, className: "red" });
}

const COLUMNS = [
  ["Transaction", (it) => h("code", {}, it.txn)],
  ["Owner", (it) => it.owner],
  ["Began", (it) => time(it.begin_time)],
  ["Times out", (it) => time(it.deadline)],
  ["Entries", (it) => count(it.entries), "number"],
  ["", rollback, "number"],
];

export function transactionsPage() {
  const rows = h("section");
  const refresh = async () => {
    const all = await list("transactions");
    const more = all.length > SHOWN && quiet(`These are the ${SHOWN} oldest of ${count(all.length)}.`);
    fill(rows, table(COLUMNS, all.slice(0, SHOWN), "No transaction is open."), more);
  };
  return { elements: [h("h1", {}, "Transactions"), rows], refresh };
}
