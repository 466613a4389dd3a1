"""Equation discovery: the plain powers that noise cannot explain."""
