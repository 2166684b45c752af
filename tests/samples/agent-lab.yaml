schema: test-bed-manifest@1

shared:
  - name: core
    type: router
    agent: rack-2
    platform: cisco_ios
    ipv4: [198.51.100.1/26]
    ssh: {host: core.lab.example, user: admin, secret: core-login, enable_secret: core-enable, old_algorithms: true}
    power: {program: relay, outlet: 2}
  - name: psu
    type: supply
    channels: [CH1, CH2]
    connection: {broker: rack-1, visa: "TCPIP::psu.lab.example::INSTR"}

beds:
  - name: bed-a
    agent: rack-1
    uses: [core, psu/ch1]
    devices:
      - name: lb0
        type: load-balancer
        ipv4: [198.51.100.10/26]
        platform: linux
        ssh: {host: lb0.lab.example, port: 22, user: admin, secret: lab-key}
        console: socket://console.lab.example:7001
        power: {pdudaemon: "http://pdu.lab.example:16421", pdu: pdu-1, outlet: 3}
        probes: {build: {command: haproxy -v, pattern: 'version (\S+)'}}
        health: ["pidof haproxy"]
        reset: ["lb-restore"]
      - name: server0
        type: server
        platform: linux
        ssh: {host: "2001:db8::30", user: root, secret: lab-key, passphrase_secret: lab-key-phrase}
        error_pattern: '^FATAL '
        power: {redfish: "https://bmc0.lab.example", system: "1", user: root, secret: bmc}
      - name: board
        type: dut
        console: {port: /dev/ttyUSB0, baud: 9600}
        power: {supply: psu, "on": ["OUTP {channel},ON"], "off": ["OUTP {channel},OFF"], off_time: 2s}
    changes:
      install-build: {devices: [lb0], commands: ["lb-install $build"], parameters: {build: '[\w.+-]+'}}
    runner: {time_limit: 2h}
  - name: bed-b
    devices:
      - {name: lb0, type: load-balancer}
