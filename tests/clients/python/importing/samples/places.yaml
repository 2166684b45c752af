bare:
  acquired: null
  acquired_resources: []
  aliases: []
  allowed: []
  changed: 2.0
  comment: ''
  created: 1.0
  matches: []
  reservation: null
  tags: {}
imx8-1:
  acquired: null
  acquired_resources: []
  aliases:
  - imx
  allowed: []
  changed: 2.0
  comment: login Hunter2m
  created: 1.0
  matches:
  - cls: '*'
    exporter: rack1
    group: imx8
    name: null
    rename: null
  - cls: NetworkService
    exporter: '*'
    group: scope
    name: null
    rename: null
  reservation: null
  tags:
    board: imx8
    rev: '1.10'
rpi-1:
  acquired: null
  acquired_resources: []
  aliases: []
  allowed: []
  changed: 2.0
  comment: ''
  created: 1.0
  matches:
  - cls: '*'
    exporter: '*'
    group: rp*
    name: null
    rename: null
  - cls: '*'
    exporter: rack1
    group: scope
    name: null
    rename: null
  reservation: null
  tags:
    board: rpi
    wifi_psk: Hunter2n
