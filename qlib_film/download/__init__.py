"""From BaoStock to the raw store, within the service's limits."""
