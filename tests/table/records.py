"""Heartbeats and assignments as a program in any language would write them."""

GIB = 1024**3


def heartbeat(node, seq=1, *, total=None, **fields):
    return {
        "v": 1,
        "type": "heartbeat",
        "node": node,
        "reporter": "machine-a",
        "incarnation": "start-1",
        "seq": seq,
        "inventory": {"total": total or {"cpu": 16, "memory": "64g", "gpu": 4}},
    } | fields


def assignment(node, version, *profiles, **fields):
    slots = [
        {"request_id": f"job-{number}", "token": number, "profile": profile}
        for number, profile in enumerate(profiles)
    ]
    return {"v": 1, "type": "assignment", "node": node, "version": version, "slots": slots} | fields
