"""The application of the Celery test. Its broker is the node that KEELQ_URL names."""

import os

from celery import Celery

app = Celery("doubler", broker=os.environ["KEELQ_URL"].replace("http://", "sqs://key:secret@"))
app.conf.task_acks_late = True
app.conf.broker_transport_options = {
    "region": "us-east-1",
    "is_secure": False,
    "polling_interval": 0.01,
    "wait_time_seconds": 1,
    "visibility_timeout": 5,
}


@app.task
def double(number, path):
    with open(path, "a") as results:
        results.write(f"{2 * number}\n")
