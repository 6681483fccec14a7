"""What a process of the tests' own listens on."""


def listening(process):
    """The address of each of its TCP servers, by port."""
    servers = (line.laddr for line in process.net_connections("tcp") if line.status == "LISTEN")
    return {port: address.removeprefix("::ffff:") for address, port in servers}
