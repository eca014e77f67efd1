"""Valid inputs for the fuzzer to start from."""

import json

from slotbus.messages import pack
from tests.support.nodes import inventory
from tests.table.records import heartbeat

_PROFILE = {"cpu": "0.5", "memory": "16g", "gpu": 2, "fpga": 1.5}


def _asking(kind, **fields):
    return pack({"v": 1, "type": kind, "request_id": "job-7", "nonce": 3, **fields})


REQUESTS = [
    _asking("request", profile=_PROFILE, ttl_s=5, wait_s=1.5, max_runtime_s=9, count=2, node="n"),
    _asking("request", profile={"gpu": 0.5}, constraints=["cuda>=12"], priority=1, tenant="t"),
    _asking("request", profile={}, gpu_memory="8g", secret="s", tenant_key="k", reply_partition=1),
    _asking("renew", token=12, secret="s"),
    _asking("release", token=12),
]
COMMANDS = [
    _asking("cordon", node="n1", device="0"),
    _asking("drain", node="n1", grace_s=5),
    _asking("revoke", target="job-1"),
    _asking("quota", tenant="t", limit=_PROFILE, weight=2, max_priority=3, key_hash="0" * 64),
    _asking("configure", settings={"policy": "spread", "max_queued": 5}),
]
_REPORT = {"request_id": "job-7", "state": "exited", "token": 4, "uid": 0, "exit_status": 1}
HEARTBEATS = [
    pack(heartbeat("n1", inventory=inventory(gpu=2, model="T4", card_memory=2**34), applied=3)),
    pack(heartbeat("n1", inventory=inventory(attributes={"rack": "r1"}), slots=[_REPORT])),
]
_POSITION = {"offsets": {"requests": 1}, "announced": 1, "announced_offsets": {}}
_HEADER = {"v": 1, "type": "batch", "number": 2, "id": "b", "parent": "a", "leader": "x"}
_ASKED = {"seq": 4, "id": "job-7", "secret": b"hash", "reply": 0, "at": 1.5}
_TERMS = {"terms": {"profile": {"gpu": 1}, "constraints": ["ssd"], "ttl_s": 5.0}}
_SLOT = {"node": "n1", "profile": {"gpu": 1}, "devices": [{"id": "g", "index": 0, "share": 1}]}
_DECISIONS = [
    {"op": "queue", **_ASKED, **_TERMS, "reason": "full", "detail": ""},
    {"op": "grant", **_ASKED, **_TERMS, "asked_at": 1.0, "slots": [_SLOT]},
]
BATCHES = [pack(_HEADER | _POSITION | {"decisions": _DECISIONS})]

MESOS = [
    b"cpus:16;mem:65536;gpus(ml):4;ports:[1-5,9-9];bugs:{a,b};disk:1.5e3",
    b'[{"name":"cpus","type":"SCALAR","scalar":{"value":4},"role":"*"},'
    b'{"name":"ports","type":"RANGES","ranges":{"range":[{"begin":1,"end":5}]}},'
    b'{"name":"bugs","type":"SET","set":{"item":["a"]}}]',
]
FLINK = [
    b"taskmanager.numberOfTaskSlots: 4\ntaskmanager.memory.process.size: 4g\n"
    b"taskmanager.memory.managed.fraction: 0.4\ntaskmanager.memory.network.fraction: 0.1\n"
    b"external-resources: gpu\nexternal-resource.gpu.amount: 2\n",
    b"taskmanager:\n  cpu: &c\n    cores: 2.5\n  memory:\n    flink.size: 2048m\n"
    b"    task.heap.size: 512m\nother: *c\nexternal-resources: [gpu, fpga]\n",
]
_YARN = {
    "resource.memory-mb": "8192",
    "resource.cpu-vcores": "${yarn.nodemanager.resource.memory-mb}",
    "resource-type.fpga": "5Gi",
    "resource-plugins.gpu.allowed-gpu-devices": "0:0,1:1",
    "node-attributes.provider.configured-node-attributes": "rack,STRING,r1",
}
_PROPERTY = "<property><name>yarn.nodemanager.{}</name><value>{}</value></property>"
_PROPERTIES = "".join(_PROPERTY.format(*item) for item in _YARN.items())
YARN = [f"<configuration>{_PROPERTIES}</configuration>".encode()]
NODE_LISTS = [b'sn,cpu_milli,memory_mib,gpu,model\nn1,64000,"262,144",2,T4\nn2,1e3,1024,,\n']
REQUEST_LISTS = [
    b"name;cpu_milli;memory_mib;num_gpu;gpu_milli;gpu_spec\np;4000;1024;1;500;T4|A10\n"
]
JOB_LISTS = [
    b"timestamp,duration,num_gpus,priority,tenant,gpu_spec\n2017-10-09 07:01:55,66.0,16,1,t,T4\n",
    b"timestamp,duration,num_gpus\n10,5,0.5\n12.5,1,1\n",
]
NVIDIA = [
    b'<nvidia_smi_log><driver_version>535.1</driver_version><gpu id="0:3B:00.0">'
    b"<product_name>NVIDIA A100</product_name><uuid>GPU-1</uuid><minor_number>2</minor_number>"
    b"<fb_memory_usage><total>40960 MiB</total><used>5 MiB</used></fb_memory_usage>"
    b"<utilization><gpu_util>7 %</gpu_util></utilization>"
    b"<temperature><gpu_temp>40 C</gpu_temp></temperature>"
    b"<processes><process_info><pid>7</pid><used_memory>5 MiB</used_memory></process_info>"
    b"</processes><mig_mode><current_mig>Enabled</current_mig></mig_mode>"
    b"<mig_devices><mig_device><index>0</index><gpu_instance_id>3</gpu_instance_id>"
    b"<fb_memory_usage><total>4864 MiB</total></fb_memory_usage></mig_device></mig_devices>"
    b"</gpu></nvidia_smi_log>"
]
TOPOLOGIES = [
    b"\tGPU0\tGPU1\tCPU Affinity\tNUMA Affinity\nGPU0\t X \tNV2\t0-7\t0\nGPU1\tNV2\t X \t8-15\t1\n"
]
_CARD = {
    "Unique ID": "0x1234",
    "Card Series": "Instinct MI210",
    "VRAM Total Memory (B)": "68702699520",
    "GPU use (%)": "3",
    "Temperature (Sensor edge) (C)": "41.0",
    "PCI Bus": "0000:03:00.0",
    "Node ID": "1",
}
ROCM = [json.dumps({"card0": _CARD, "system": {"Driver version": "6.7.0"}}).encode()]
INVITATIONS = [f"slotbus join user:users.1:{'a' * 26}:{'b' * 32}@[::1]:9092/slotbus".encode()]
