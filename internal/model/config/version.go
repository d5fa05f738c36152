package config

// Release is the programs' semantic version. The Makefile reads it from the line below, and a release
// build may set it with -ldflags -X.
var Release = "1.1.0"
