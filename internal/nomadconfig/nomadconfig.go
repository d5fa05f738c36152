// Package nomadconfig reads single settings from the Nomad agent's configuration.
package nomadconfig

import (
	"cmp"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"nomad-bridge-cni/internal/docker"
)

// DefaultPath is where Nomad's packages keep the agent's configuration.
const DefaultPath = "/etc/nomad.d"

// Usage describes the flag that names another.
const Usage = "the Nomad agent's configuration file or directory, as a `PATH`"

// Setting returns the last value that the file or directory config gives a key, or "".
// A pattern will do, since the keys that we ask for are unique and plain.
func Setting(config, key string) (value string) {
	paths := []string{config}
	entries, _ := os.ReadDir(config) // it may be one file, or not there
	for _, entry := range entries {
		if extension := filepath.Ext(entry.Name()); extension == ".hcl" || extension == ".json" {
			paths = append(paths, filepath.Join(config, entry.Name()))
		}
	}
	comments := regexp.MustCompile(`(?m)(^|\s)(#|//).*$|(^|\s)/\*(?s:.*?)\*/`)
	setting := regexp.MustCompile(`\b` + key + `"?\s*[=:]\s*(?:"([^"]*)"|(\w+))`)
	for _, path := range paths {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, _ := os.ReadFile(path)
		for _, match := range setting.FindAllSubmatch(comments.ReplaceAll(text, nil), -1) {
			value = string(match[1]) + string(match[2])
		}
	}
	return value
}

// DockerSocketUsage describes the flag whose value DockerSocket takes.
const DockerSocketUsage = "ask Docker at this `PATH` (default the endpoint in " + DefaultPath + ", else DOCKER_HOST, else " + string(docker.DefaultSocket) + ")"

// DockerSocket returns the one that the operator has named, or else the one that Nomad's
// Docker driver uses. config is as for Setting.
func DockerSocket(named, config string) docker.Socket {
	if named != "" {
		return docker.Socket(strings.TrimPrefix(named, "unix://"))
	}
	for _, endpoint := range []string{Setting(config, "endpoint"), os.Getenv("DOCKER_HOST")} {
		if path, local := strings.CutPrefix(endpoint, "unix://"); local {
			return cmp.Or(docker.Socket(path), docker.DefaultSocket)
		}
	}
	return docker.DefaultSocket
}
