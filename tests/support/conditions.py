"""A lab to choose from, and the beds that each kind of condition takes there."""

BEDS = b"""
schema: test-bed-manifest@1
beds:
  - name: a
    labels:
      {rev: v2, wifi: true, memory_gb: 8, tags: [BLE, 5g], speeds: [10, 100], Asset tag: North Lab 1, os.version: 3}
    devices:
      - {name: b1, type: board, installed: {build: "17.10"}, labels: {chip: x1, ram: 8}, product: Dev Kit}
      - {name: b2, type: board, installed: {build: "17.10"}, labels: {chip: x2, ram: 4}}
      - {name: psu, type: psu, labels: {volts: 12}}
  - name: b
    labels: {rev: v3, memory_gb: 16.0, tags: [lte], build: nightly}
    devices:
      - {name: b1, type: board, installed: {build: "17.09"}, labels: {chip: x2}}
      - {name: b2, type: board, installed: {build: "17.9"}, labels: {chip: [x2, x3], ram: 16}}
  - name: c
    labels: {rev: v4, wifi: false, memory_gb: 128, tags: []}
    devices: [{name: b1, type: board, installed: {build: SecureEdge_18_0, base: Edge_18_0}, labels: {chip: x1}}]
  - name: d
    labels: {memory_gb: lots}
    devices: [{name: b1, type: board}]
"""

ROWS = {
    "rev=v2": "a",
    "rev!=v3": "acd",
    "rev in (v2,v4)": "ac",
    "tags=ble": "a",
    "wifi": "ac",
    "!wifi": "bd",
    "memory_gb>=16": "bc",
    "memory_gb>16": "c",
    "memory_gb<16": "a",
    "memory_gb<=16": "ab",
    "build>=17.9": "abc",
    "build>17.9.4a": "ac",
    "build<18": "ab",
    "build=17.9": "b",
    "board.chip=x2": "ab",
}
