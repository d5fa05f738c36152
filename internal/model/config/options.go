package config

import (
	"log/slog"
	"path/filepath"
	"strings"
	"time"
)

// Options are the settings that concern a call rather than a network.
type Options struct {
	// LockTimeout bounds the wait for a lock, and Timeout the whole call.
	LockTimeout time.Duration
	Timeout     time.Duration
	LogFile     string
	LogLevel    slog.Level
}

// CleanupTime bounds each stage of undoing a call's work after its Timeout.
func (o Options) CleanupTime() time.Duration {
	return min(max(o.Timeout, 2*time.Second), 10*time.Second)
}

// DefaultOptions apply where there is no readable configuration.
var DefaultOptions = Options{LockTimeout: 30 * time.Second, Timeout: time.Minute, LogLevel: slog.LevelWarn}

func readDuration(r Reader, key string, fallback time.Duration) time.Duration {
	raw, ok := r.Lookup(key)
	if !ok {
		return fallback
	}
	d, err := time.ParseDuration(strings.Trim(string(raw), `"`))
	if err != nil || d <= 0 {
		r.Failf(key, "%.60s is not a positive duration", raw).Fixf(`write it like "30s" or "500ms"`)
		return fallback
	}
	return d
}

// OptionsOf returns what can be read of the options in a faulty configuration.
func OptionsOf(data []byte) Options {
	o, _ := ParseObject(data) // without an object, all options have their defaults
	return readOptions(lenientReader(o))
}

func readOptions(r Reader) Options {
	return Options{
		LockTimeout: readDuration(r, "lockTimeout", DefaultOptions.LockTimeout),
		Timeout:     readDuration(r, "timeout", DefaultOptions.Timeout),
		LogFile:     readLogFile(r),
		LogLevel:    readLogLevel(r),
	}
}

func readLogFile(r Reader) string {
	path := Read(r, "logFile", "")
	if path != "" && !filepath.IsAbs(path) {
		r.Failf("logFile", "%q is relative", path).Fixf("give an absolute path")
		return ""
	}
	return path
}

func readLogLevel(r Reader) (level slog.Level) {
	name := Choose(r, "logLevel", "warn", "debug", "info", "warn", "error")
	_ = level.UnmarshalText([]byte(name)) // every choice is a level that slog knows
	return level
}
