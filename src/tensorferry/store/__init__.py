"""Values held by a server: handles, contexts, names, queues, functions and shared memory, and the clients."""
