import hashlib

import tensorferry as ferry


class RestartableServer:
    """A `ferry.Server` that comes back on the same address."""

    def __init__(self, data_directory, **options):
        self.directory, self.address, self._options = data_directory, "127.0.0.1:0", options
        self._clients = []
        self.start()

    def start(self):
        self.server = ferry.Server(self.address, data_directory=self.directory, token="test", **self._options)
        self.address = self.server.address

    def stop(self):
        self.server.close()

    def restart(self):
        self.stop()
        self.start()

    def connect(self, **options):
        self._clients.append(ferry.connect(self.address, **{"token": "test"} | options))
        return self._clients[-1]

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for client in self._clients:
            client.close(flush=False)
        self.stop()


def get_entry_path(directory, kind, name, suffix):
    return directory / kind / f"{hashlib.sha256(name.encode()).hexdigest()}.{suffix}"


def read_tree(directory):
    return {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
