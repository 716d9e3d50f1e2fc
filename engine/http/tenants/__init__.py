"""The routes about a tenant as a customer: its bill, its LoRAs, and its leaving."""
