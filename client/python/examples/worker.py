"""A worker that turns each order into an invoice, exactly once. Ctrl-C stops it."""

import keelq


def bill(order: keelq.Job) -> keelq.Verdict:
    return keelq.PassOn({"invoices": [f"invoice for {order.payload}"]})


with keelq.Client() as client:
    client.queue("orders").work(bill, concurrency=8)
