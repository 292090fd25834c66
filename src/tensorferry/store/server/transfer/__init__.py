"""How large values travel to and from the server. Each session has one strategy."""
