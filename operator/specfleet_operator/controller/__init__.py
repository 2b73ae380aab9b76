"""The control loop: watches, the work queue, leader election and one reconcile pass."""
