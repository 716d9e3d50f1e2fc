"""Front ends and engines that meet at a RabbitMQ. `docs/reference/broker-messages.md` has the format."""
