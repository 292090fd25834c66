"""What the server stores: values, names, queues and tickets. It knows no session."""
