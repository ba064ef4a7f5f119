"""All that distrib knows about nginx's cache.

The `nginx` kind is `action`, which reads nginx's `config` and has a helper process do the
`purging`. `clear` leaves the caches that it meets to `invalidating`, `search` and `kept_folders`.

The helper imports `purging` and those three, so they and their imports must need only the standard
library.
"""
