// Package sysctl reads and changes how the kernel is set up: the settings of a network
// namespace below /proc/sys, and the modules that are loaded.
package sysctl
