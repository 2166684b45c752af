## An exporter's resources.
imx8:
  location: Hall 2
  USBSerialPort:
    match: {ID_PATH: "pci-0000:00:14.0-usb-0:1:1.0"}
  NetworkService: {address: "192.0.2.201%vlan103", username: root, password: Hunter2l}
  PDUDaemonPort: {host: pdu.lab.example, pdu: pdu-1, index: 3}
rpi:
  console: {cls: NetworkSerialPort, host: ts.lab.example, port: 7002, speed: 9600}
  NetworkService: {address: 192.0.2.202, username: pi}
scope:
  NetworkService: {address: 192.0.2.203, username: lab}
spare:
  NetworkService: {address: 192.0.2.204, username: lab}
