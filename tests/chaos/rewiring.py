"""Edits of the manifest that give the benches' supplies other keys."""


def benches_of(manifest):
    return [bed for bed in manifest["beds"] if bed["name"].startswith("bench")]


def rewire(manifest, bench, supplies, chance, suffix):
    """Makes one edit to a bench of the manifest. Each new name ends in `suffix`."""
    benches = benches_of(manifest)
    listed = {_first_name(device) for each in benches for device in each["devices"]}
    if dropped := sorted(supplies.keys() - listed):
        bench["devices"].append(supplies[dropped[0]] | {"name": f"{dropped[0]}-{suffix}"})
        return
    edit = chance.choice(("rename the bed", "rename", "move", "drop", "add or remove a probe"))
    own = [device for device in bench["devices"] if device["type"] == "psu"]
    if not own:
        fullest = max(benches, key=lambda each: sum(device["type"] == "psu" for device in each["devices"]))
        _move(next(device for device in fullest["devices"] if device["type"] == "psu"), fullest, bench)
    elif edit == "rename the bed":
        bench["name"] = f"{_first_name(bench)}-{suffix}"
    elif edit == "rename":
        own[0]["name"] = f"{_first_name(own[0])}-{suffix}"
    elif edit == "move":
        _move(own[0], bench, chance.choice(benches))
    elif edit == "drop":
        bench["devices"].remove(own[0])
    else:
        bench["devices"] = own if len(own) < len(bench["devices"]) else [*own, {"name": "probe", "type": "probe"}]


def _move(device, source, target):
    source["devices"].remove(device)
    target["devices"].append(device)


def _first_name(named):
    return named["name"].partition("-")[0]
