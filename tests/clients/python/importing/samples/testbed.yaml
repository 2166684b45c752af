# The old password was Hunter2g.
testbed:
  name: core-pair
  credentials:
    default: {username: ops, password: Hunter2h}
    enable: {password: "%ENV{HOME}"}
  tacacs: {username: ops}
  passwords: {enable: Hunter2i}
devices:
  r1: &router
    type: router
    os: iosxe
    version: "17.10"
    model: C8300
    connections:
      defaults: {via: cli}
      a: {protocol: telnet, ip: 203.0.113.5, port: 2001}
      cli: {protocol: ssh, ip: 203.0.113.41, password: Hunter2j}
    custom: {bmc: "https://root:Hunter2k@203.0.113.6"}
  r2:
    <<: *router
    model: "%{testbed.passwords.enable}"
    alias: "%ENV{HOME}"
    connections:
      cli: {protocol: ssh, host: r2.lab.example}
topology:
  r1:
    interfaces:
      Ethernet1/1: {type: ethernet, link: r1-r2, ipv4: 198.51.100.8/31, ipv6: "2001:db8:c::1/64"}
      Loopback0: {type: loopback, ipv4: 198.51.100.99}
  r2:
    interfaces:
      Ethernet1/1: {type: ethernet, link: r1-r2, ipv4: 198.51.100.9/31}
