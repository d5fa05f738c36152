package agent

import (
	"log/slog"
	"reflect"
	"slices"
	"sync"

	"nomad-bridge-cni/internal/nomad/conflist"
)

// locator shares the latest locations between the duties.
type locator struct {
	log *slog.Logger
	// reading lets one duty at a time read the files. mu is not held meanwhile, so a slow
	// file system holds up no repair.
	reading sync.Mutex
	mu      sync.Mutex
	latest  conflist.Locations
}

func newLocator(first conflist.Locations, log *slog.Logger) *locator {
	for _, warning := range first.Warnings() {
		log.Warn(warning)
	}
	return &locator{log: log, latest: first}
}

func (l *locator) current() conflist.Locations {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.latest
}

// refresh reads Nomad's configuration again, and logs each fault once. It reports whether
// anything is different.
func (l *locator) refresh() (changed bool) {
	l.reading.Lock()
	defer l.reading.Unlock()
	before := l.current()
	now := before.FindAgain()
	l.mu.Lock()
	l.latest = now
	l.mu.Unlock()

	for _, warning := range now.Warnings() {
		if !slices.Contains(before.Warnings(), warning) {
			l.log.Warn(warning)
		}
	}
	newSettings := !reflect.DeepEqual(before.Nomad, now.Nomad)
	if newSettings {
		l.log.Info("Nomad's configuration has changed", "conflists", now.ConflistDirs, "plugins", now.PluginDirs, "docker", now.Docker)
	}
	return newSettings || !slices.Equal(before.Warnings(), now.Warnings())
}
