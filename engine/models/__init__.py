"""The models and LoRAs that one engine serves, and an admin's changes to them."""
