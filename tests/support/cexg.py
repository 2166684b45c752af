"""A stand-in for the cexg gateway and its devices, written from a reading of cexg's source at version 0.4.4.

A workbook here is b"PK" and a word for how its run goes. See RUNS.
"""

import base64
import hashlib
import json
import re
import time
from copy import deepcopy
from datetime import datetime
from ipaddress import ip_interface

from tests.support.jobs import answering
from tests.support.scripted import mcp

# The exit code and each case's result. A case that the result database has no row for has None.
RUNS = {
    "passes": (0, ["PASS"]),
    "fails": (1, ["pass", "FAIL"]),
    "lacks a row": (0, ["PASS", None]),
    "hangs": (124, ["PASS", None]),
    "is killed": (137, ["PASS", None]),
}
CONFIGURED_BUILD = "Vendor_Beta_X_1_9_0_0_1"
_LEASED = ("lease_heartbeat", "lease_release", "env_prepare", "probe_show", "bed_topology")
_SUBMITS = {"case_submit": "xlsx_b64", "build_install": "install_b64"}


class Refusal(Exception):
    def __init__(self, error, stage):
        self.answer = {"ok": False, "error": error, "stage": stage, "reached_device": False}


class Cexg:
    def __init__(self, version):
        self.has_sequences, self.files_by_device = version >= "0.4.3", version >= "0.4.4"
        self.software = "Vendor Beta.X-1.10.5.0.585"
        self.addresses = ["198.51.100.150/28", "2001:db8:ce::150/64"]
        self.hosts, self.neighbours = [], {}
        self.is_reachable, self.loses_submits, self.install_result = True, False, "PASS"
        self.records, self.tasks, self.heard = {}, {}, []
        self.lease, self.skew = None, 0
        self._tokens, self._prepared, self._cache = 0, {}, None
        tools = ["lease_acquire", *_LEASED, "case_submit", "case_request", "case_status", "case_results"]
        self.respond = mcp([tools + ["build_install"] * self.files_by_device], self._call, version)

    def journal_gc(self, holder, scope, through):
        """Frees the records of one exact holder. Only then does `gc` remove their tasks' files."""
        for request_id, record in list(self.records.items()):
            if (record["subject"], record["sequence_scope"]) == (holder, scope) and record["sequence"] <= through:
                del self.records[request_id]

    def _call(self, request, headers):
        self.heard.append(tool := request["params"]["name"])
        arguments, subject = request["params"]["arguments"], f"hub/{headers['X-Circle-Hub-Actor']}"
        if tool in _SUBMITS and self.loses_submits:
            self.skew += 200
            return 502, {}, b""
        try:
            if tool in _SUBMITS:
                return answering(request, self._submit(tool, subject, **arguments))
            if tool in _LEASED:
                self._require_lease(subject, arguments.pop("lease_id"), arguments.pop("token"))
            return answering(request, {"ok": True} | getattr(self, tool)(subject, **arguments))
        except Refusal as refusal:
            return answering(request, refusal.answer)

    def _require_lease(self, subject, lease_id, token):
        if self.lease != {"holder": subject, "lease_id": lease_id, "token": token}:
            raise Refusal("no such lease", "lease")

    def lease_acquire(self, subject):
        if self.lease and self.lease["holder"] != subject:
            raise Refusal(f"{self.lease['holder']} has the bed", "admission")
        if not (renewed := bool(self.lease)):
            self._tokens += 1
            self.lease = {"holder": subject, "lease_id": f"lease-{self._tokens}", "token": self._tokens}
        return self.lease | {"renewed": renewed}

    def lease_heartbeat(self, _):
        return self.lease

    def lease_release(self, _):
        self.lease = None
        return {"released": True}

    def env_prepare(self, _):
        build = self._prepared[self.lease["lease_id"]] = re.sub(r"\W+", "_", self.software)
        checks = [
            {"check": "framework_files", "ok": True, "detail": ""},
            {"check": "device_0_reachable", "ok": True, "detail": ""},
            {"check": "device_1_reachable", "ok": self.is_reachable, "detail": ""},
        ]
        return {"ready": self.is_reachable, "checks": checks, "device_build": build}

    def probe_show(self, _, command, device_index):
        assert device_index == 0
        masks = [(each.ip, each.netmask if each.version == 4 else each.network.prefixlen) for each in self._interfaces]
        lines = {
            "show version": [f" Software Version : {self.software}", " Host name : APV"],
            "show ip address": [f'ip address "port1" {address} {mask}' for address, mask in masks],
        }
        return {"output": "\r\n".join([command, *lines[command], "APV#"]), "truncated": False}

    @property
    def _interfaces(self):
        return list(map(ip_interface, self.addresses))

    def bed_topology(self, _, refresh=False):
        if refresh or self._cache is None:
            port = {f"ipv{each.version}": str(each) for each in self._interfaces}
            device = {"name": "APV0", "type": "负载均衡", "interfaces": {"port1": port}}
            device |= {family: [address] for family, address in port.items()}
            unprobed = ["APV0", *(host["name"] for host in self.hosts if "interfaces" not in host)]
            observation = {"unprobed_devices": unprobed, "unregistered_neighbours": self.neighbours}
            self._cache = deepcopy({"topology": {"devices": [*self.hosts, device]}, "observation": observation})
        return self._cache | {"services": []}

    def _submit(self, tool, subject, lease_id, token, request_id, not_after=None, **rest):
        payload = base64.b64decode(rest.pop(_SUBMITS[tool]))
        assert rest.keys() == ({"dispatch_sequence", "sequence_scope"} if self.has_sequences else set())
        note = {"not_after_ignored": True} if self.has_sequences and not_after else {}
        digest = hashlib.sha256(payload).hexdigest()
        if request_id in self.records:
            assert self.records[request_id]["xlsx_sha256"] != digest, "it was submitted twice"
            return Refusal("this id has other bytes", "admission").answer | note
        sequence = rest.get("dispatch_sequence")
        assert sequence is None or all(sequence > each["sequence"] for each in self.records.values())
        record = self.records[request_id] = {"request_id": request_id, "xlsx_sha256": digest, "subject": subject}
        record |= {"sequence": sequence, "sequence_scope": rest.get("sequence_scope")}
        try:
            if not self.has_sequences and datetime.fromisoformat(not_after).timestamp() < time.time():
                raise Refusal("too late", "admission")
            self._require_lease(subject, lease_id, token)
            code, results = self._install(payload) if tool == "build_install" else self._run(payload)
        except Refusal as refusal:
            record |= {"state": "rejected", "stage": refusal.answer["stage"], "reached_device": False}
            return refusal.answer | note | {"request_id": request_id}
        record |= {"state": "started", "reached_device": True, "task_id": (task_id := f"cex_{len(self.tasks)}")}
        build = self._prepared.get(lease_id, CONFIGURED_BUILD) if self.files_by_device else CONFIGURED_BUILD
        self.tasks[task_id] = record | {"payload": payload, "rc": code, "results": results, "filed_under": build}
        return {"ok": True, "task_id": task_id, "request_id": request_id, "sha256": digest} | note

    def _run(self, workbook):
        if not workbook.startswith(b"PK "):
            raise Refusal("no workbook", "precheck")
        return RUNS[workbook[3:].decode()]

    def _install(self, payload):
        asked = json.loads(payload)
        in_image = re.fullmatch(r"[^-]+-(.+)\.(?:click|array)", asked.get("image", ""))
        if asked.keys() != {"schema", "build", "image"} or not in_image or in_image[1] != asked["build"]:
            raise Refusal("the image is not of that build", "admission")
        assert asked["schema"] == "bed-install@1"
        self.software = f"Vendor {asked['build'].replace('_', '.')}"
        return 0, [self.install_result]  # The exit code does not follow the cases.

    def case_request(self, subject, request_id):
        record = self.records.get(request_id, {})
        journal = {"gateway_time": time.time() + self.skew, "gc_before": 0, "journal_id": "J", "subject": subject}
        return journal | (record | {"found": True} if record.get("subject") == subject else {"found": False})

    def _task(self, subject, task_id):
        if self.tasks[task_id]["subject"] != subject:
            raise Refusal("another's task", "admission")
        return self.tasks[task_id]

    def case_status(self, subject, task_id):
        return {"state": "done", "rc": self._task(subject, task_id)["rc"], "log_tail": ""}

    def case_results(self, subject, task_id):
        task = self._task(subject, task_id)
        cases = [
            {"case_id": str(n), "result": word, "log": f"end case: {n}\n" if word else "", "log_stale": False}
            for n, word in enumerate(task["results"])
        ]
        channel = "missing_after_done" if None in task["results"] else "ready"
        ids = {name: task[name] for name in ("request_id", "task_id", "xlsx_sha256", "rc")}
        return ids | {"channel": channel, "ownership": "staging_directory", "cases": cases}
