"""The messages, and the connections and queues that carry them."""
