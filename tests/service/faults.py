"""What can be done to a `Trial`. Each fault is undone before it returns, but does not wait for the service to mend."""

import signal
import time

from confluent_kafka.admin import NewPartitions

MOST_WORKERS = 3


def kill(trial):
    name, worker = trial.pick()
    worker.kill()
    trial.launch(name)


def lose_a_disk(trial):
    name, worker = trial.pick()
    worker.kill()
    worker.wipe()
    trial.launch(name)


def terminate(trial):
    name, worker = trial.pick()
    worker.stop()
    trial.launch(name)


def pause(trial):
    """The worker wakes believing that it still owns its partitions, after another has moved them on."""
    if len(trial.workers) == 1:
        join(trial)
    trial.assemble()
    trial.recover()
    _, worker = trial.pick()
    worker.pause()
    trial.recover()
    worker.wake()


def join(trial):
    if len(trial.workers) == MOST_WORKERS:
        leave(trial)
    trial.launch()


def leave(trial):
    """Its state folder stays, and is out of date if a worker ever starts on it again."""
    if len(trial.workers) == 1:
        join(trial)
    name, worker = trial.pick()
    worker.stop()
    del trial.workers[name]


def kill_a_broker(trial):
    _await_replicas(trial)
    node = trial.random.choice(trial.nodes)
    node.kill()
    trial.ensemble.ask("status")  # the cluster still lists the dead node
    trial.recover()
    node.start()


def freeze_the_coordinator(trial):
    """Its connections stay open and say nothing. Returns the seconds for which predictions stalled."""
    _await_replicas(trial)
    port = trial.ensemble.group().coordinator.port
    node = next(node for node in trial.nodes if node.port == port)
    node.process.send_signal(signal.SIGSTOP)
    try:
        return trial.recover()
    finally:
        node.process.send_signal(signal.SIGCONT)


def add_a_partition(trial):
    kafka, topic = trial.ensemble.kafka, trial.ensemble.topic(trial.random.choice(("events", "labels")))
    kafka.admin.create_partitions([NewPartitions(topic, len(kafka.partitions(topic)) + 1)])[topic].result()


def block_an_expert(trial):
    order = trial.ensemble.folder / "block"
    order.touch()
    trial.ensemble.until(lambda: not order.exists(), "an expert to block")


def _await_replicas(trial):
    """A second broker fault while copies are still behind would be an outage, which is another test."""

    def in_sync():
        topics = trial.ensemble.kafka.topics().values()
        return all(len(part.isrs) == len(trial.nodes) for topic in topics for part in topic.partitions.values())

    trial.ensemble.until(in_sync, "every replica to catch up")


WORKER_FAULTS = (kill, lose_a_disk, terminate, pause, join, leave)
CLUSTER_FAULTS = (kill_a_broker, freeze_the_coordinator, add_a_partition, block_an_expert)


def inflict(trial, fault):
    """Half the time the next fault comes while the service is still mending from this one."""
    result = fault(trial)
    if trial.random.random() < 0.5:
        trial.recover()
    time.sleep(trial.random.random())
    return result
