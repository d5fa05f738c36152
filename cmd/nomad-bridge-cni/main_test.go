package main

import (
	"runtime/debug"
	"slices"
	"strings"
	"testing"

	"nomad-bridge-cni/internal/app/cli"
)

// Every call maps and initialises all that is linked in. libcni, and most packages of the
// stock plugins, bring OpenTelemetry and an HTTP client, which add a third to the binary.
func TestNoTelemetryIsLinkedIn(t *testing.T) {
	info, _ := debug.ReadBuildInfo()
	linked := func(prefix string) bool {
		return slices.ContainsFunc(info.Deps, func(m *debug.Module) bool { return strings.HasPrefix(m.Path, prefix) })
	}
	if !linked("github.com/vishvananda/netlink") || linked("go.opentelemetry.io/") {
		t.Errorf("want netlink and no OpenTelemetry among the modules:\n%s", info)
	}
}

// A build without some feature refuses its keys by this list.
func TestEveryFeatureKeyIsListed(t *testing.T) {
	if got, want := cli.FeatureKeys(), features().Schema().ExtensionKeys(); !slices.Equal(got, want) {
		t.Errorf("cli.FeatureKeys has %q, and the features have %q", got, want)
	}
}
