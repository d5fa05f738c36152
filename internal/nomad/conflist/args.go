package conflist

import (
	"os"
	"path/filepath"
)

// ConflistArgs returns the flags that another command needs, beside NomadArgs, to read the
// same conflists from any working directory and without this process's environment.
func (l Locations) ConflistArgs() []string {
	return pathArgs("--config-dir", l.namedConflistDirs())
}

// NomadArgs returns the flags that make another command read the same Nomad configuration.
func (l Locations) NomadArgs() []string {
	return pathArgs("--nomad-config", l.namedNomadPaths())
}

// DockerArgs returns the flags that another command needs, beside NomadArgs, to ask the same Docker.
func (l Locations) DockerArgs() []string {
	if l.flags.DockerSocket == "" {
		return nil
	}
	return []string{"--docker-socket", absolute(string(l.Docker))}
}

// pathArgs leaves out a path that does not exist, which the flag would refuse.
func pathArgs(flag string, paths []string) []string {
	var args []string
	for _, path := range paths {
		_, err := os.Stat(path)
		if err == nil {
			args = append(args, flag, absolute(path))
		}
	}
	return args
}

func absolute(path string) string {
	abs, err := filepath.Abs(path)
	if err != nil {
		return path // the working directory is gone
	}
	return abs
}
