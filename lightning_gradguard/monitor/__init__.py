"""The measurements that are taken on every step, and the records that are kept of them."""
