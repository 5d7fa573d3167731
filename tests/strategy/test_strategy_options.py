import pickle
from datetime import timedelta

import lightning.pytorch as pl
import pytest

import lightning_ringstrategy
from lightning_ringstrategy import LossAggregation, LossOnly, RingStrategy


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bucket_cap_mb": -1}, ValueError, "bucket_cap_mb must be a number >= 0"),
        ({"bucket_cap_mb": float("nan")}, ValueError, "bucket_cap_mb"),
        ({"bucket_cap_mb": "big"}, ValueError, "bucket_cap_mb"),
        ({"transport": "udp"}, ValueError, "transport must be one of 'auto', 'shm', 'tcp'"),
        ({"topology": "star"}, ValueError, "topology must be one of .*'bidirectional'"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"loss_aggregation": "median"}, ValueError, "loss_aggregation must be one of 'mean'"),
        ({"loss_aggregation": LossOnly}, ValueError, "an instance of LossAggregation"),
        ({"broadcast_buffers": "no"}, ValueError, "broadcast_buffers"),
        ({"compression": "zip"}, ValueError, "compression must be one of 'bf16', 'fp16', 'int8'"),
        ({"verify_every": -1}, ValueError, "verify_every must be a whole number"),
        ({"verify_every": 2.5}, ValueError, "verify_every must be a whole number"),
        ({"verify_every": True}, ValueError, "verify_every must be a whole number"),
        *(
            ({"batch_shares": value}, ValueError, "batch_shares must be None, 'auto' or a list")
            for value in ("3,1", 2, [], [1, 0], [1, float("nan")], [True, 1], ["1", "2"], {0: 1})
        ),
        ({"batch_shares": "auto", "loss_aggregation": LossAggregation()}, ValueError, "Define its"),
        ({"interfaces": []}, ValueError, "interfaces must list"),
        ({"port_range": "9-1"}, ValueError, "port_range must be like"),
        ({"advertise": "host:80"}, ValueError, "advertise must be a host name"),
        ({"peer_timeout": 0}, ValueError, "peer_timeout"),
        ({"process_group_backend": "gloo", "compression": "int8"}, ValueError, "compression appl"),
        ({"process_group_backend": "gloo", "peer_timeout": 5}, ValueError, "peer_timeout applies"),
        ({"start_method": "thread"}, ValueError, "start_method"),
        ({"bucket_cap": 8}, TypeError, "no option 'bucket_cap'. Did you mean 'bucket_cap_mb'"),
        ({"ddp_comm_hook": print}, ValueError, "ddp_comm_hook.*compression"),
        ({"shard_optimizer": True, "loss_aggregation": "local_sgd"}, ValueError, "Drop one"),
        ({"model_averaging_period": 4}, ValueError, "model_averaging_period.*loss_only"),
        ({"init_sync": False}, ValueError, "init_sync=False: every rank starts from rank 0's"),
        ({"process_group": object()}, ValueError, "process_group: .*all ranks"),
        ({"device_mesh": object()}, ValueError, "device_mesh: .*all ranks"),
        ({"mixed_precision": object()}, ValueError, "mixed_precision: .*Trainer's precision"),
        ({"forward_sync_buffers": "no"}, ValueError, "forward_sync_buffers must be True or False"),
        ({"static_grph": True}, TypeError, "Did you mean 'static_graph'"),
        ({"process_group_backend": "glo"}, ValueError, "process_group_backend must be one of"),
        ({"process_group_backend": "gloo", "transport": "tcp"}, ValueError, "transport applies"),
    ],
)
def test_a_bad_option_fails_at_construction(options, error, message):
    with pytest.raises(error, match=message):
        RingStrategy(**options)


@pytest.mark.parametrize("steps", [0, 1.5, True, None])
def test_a_bad_averaging_period_is_refused(steps):
    with pytest.raises(ValueError, match="average_every must be a whole number"):
        LossOnly(average_every=steps)


def test_a_subclass_with_a_bad_period_is_refused():
    class Never(LossAggregation):
        average_every = -1

    with pytest.raises(ValueError, match="average_every"):
        RingStrategy(loss_aggregation=Never())


def test_letter_case_and_needless_ddp_arguments_are_accepted():
    strategy = RingStrategy(
        transport="TCP",
        topology="Ring",
        loss_aggregation="Loss_Only",
        timeout=timedelta(seconds=5),
        find_unused_parameters=True,
        gradient_as_bucket_view=True,
        static_graph=True,
        ddp_comm_hook=None,
    )
    copy = pickle.loads(pickle.dumps(strategy))
    assert (copy._options.transport, copy._options.topology) == ("tcp", "ring")
    assert isinstance(copy._aggregation, LossOnly)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [(None, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_either_of_ddps_names_turns_the_buffers_off(old, new, expected):
    strategy = RingStrategy(broadcast_buffers=old, forward_sync_buffers=new)
    assert strategy._settings.broadcast_buffers is expected


def test_compression_none_is_no_compression():
    strategy = RingStrategy(compression="none", process_group_backend="gloo")
    assert strategy._settings.compression is None


@pytest.mark.parametrize(
    ("name", "method"),
    [("ring", "popen"), ("ring_spawn", "spawn"), ("ring_fork", "fork"), ("ring_notebook", "fork")],
)
def test_names_are_registered(name, method):
    strategy = pl.Trainer(strategy=name, accelerator="cpu", devices=2, logger=False).strategy
    assert isinstance(strategy, RingStrategy)
    assert strategy._start_method == method


def test_public_names():
    assert sorted(lightning_ringstrategy.__all__) == [
        *(
            "CorruptionError",
            "EmergencyCheckpoint",
            "FabricRingStrategy",
            "LocalSGD",
            "LossAggregation",
            "LossOnly",
            "MismatchError",
        ),
        *("PeerLostError", "RingError", "RingOptions", "RingStrategy", "RingTimeoutError"),
        *("all_gather", "all_sum"),
    ]


@pytest.mark.parametrize(
    ("name", "cure"),
    [("INTERFACE", "Did you mean LIGHTNING_RING_INTERFACES"), ("COMPRESSION", "Pass compression")],
)
def test_a_variable_that_nothing_reads_is_refused(monkeypatch, name, cure):
    for harmless in "PORT", "SERVICE_HOST", "TIMEOUT":
        monkeypatch.setenv(f"LIGHTNING_RING_{harmless}", "5")
    RingStrategy()
    monkeypatch.setenv(f"LIGHTNING_RING_{name}", "x")
    with pytest.raises(ValueError, match=f"LIGHTNING_RING_{name} is set.* {cure}"):
        RingStrategy()
