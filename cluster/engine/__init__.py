"""Scheduling and recovery as pure logic: events in, plans out. No Ray, torch, socket or clock."""
