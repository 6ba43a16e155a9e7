PAGE = 32  # the slots in a page of the KV pool
