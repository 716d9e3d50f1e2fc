"""Front ends and engines that exchange jobs through RabbitMQ.

`docs/reference/broker-messages.md` describes the format of the messages.
"""
