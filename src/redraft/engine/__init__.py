"""Requests, their scheduling and their KV pages. Nothing here touches a tensor."""
