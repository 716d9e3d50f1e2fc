"""Front ends and engines that meet at a RabbitMQ. `docs/broker-messages.md` has the format."""
