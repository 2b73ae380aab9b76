"""Receives Alertmanager's notifications, and stores them in a resource's status."""
