"""Pooled HTTP/1.1 connections to back ends."""
