"""Who goes next: order, quotas, reservations and preemption."""
