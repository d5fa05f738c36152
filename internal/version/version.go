// Package version holds the release number.
package version

// Version is a semantic version. A release build may set it with -ldflags -X.
var Version = "1.1.0"
