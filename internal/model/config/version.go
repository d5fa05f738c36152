package config

// This file holds the release number.

// Release is a semantic version. A release build may set it with -ldflags -X.
var Release = "1.1.0"
