package conflist

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/nomadconfig"
)

const (
	// nomadConfigVariable lists Nomad's -config arguments, with colons between them.
	nomadConfigVariable = "NOMAD_CONFIG_PATH"
	// defaultConflistDir is Nomad's default cni_config_dir.
	defaultConflistDir = "/opt/cni/config"
	// sharedDir holds the conflists of other runtimes, such as containerd.
	sharedDir = "/etc/cni/net.d"
)

// Locations says where the commands and the agent find conflists, plugins and Docker. That is
// decided from their flags, their environment and Nomad's configuration. A CNI call needs none
// of it, since the runtime tells it everything.
//
// If one of Nomad's files is faulty, whatever that file might have set is a guess from the
// other files and the defaults. A guess is good enough to report and to heal. Before removing
// or reconfiguring anything, ask the matching Require method.
type Locations struct {
	// Schema and Providers are the features' share of the configuration. Locate leaves them to its caller.
	Schema    config.Schema
	Providers []Provider

	// ConflistDirs has the conflists of all runtimes. NomadConflistDirs is the same without
	// the directory that only other runtimes read.
	ConflistDirs, NomadConflistDirs []string
	PluginDirs                      []string
	Docker                          docker.Socket

	// Nomad is what was read from NomadPaths, and NomadFaults what could not be.
	Nomad       nomadconfig.Config
	NomadPaths  []string
	NomadFaults []*nomadconfig.FileError

	flags  LocationFlags
	getenv func(string) string
	// guessed means that Nomad lacks the settings of a faulty file.
	guessed bool
}

// Locate reads Nomad's configuration and decides.
func Locate(flags LocationFlags, getenv func(string) string) Locations {
	l := Locations{flags: flags, getenv: getenv}
	l.readNomad()
	l.decide()
	return l
}

// FindAgain is Locate for a program that keeps running. While a file is faulty, the last
// settings that were read in full stay in force, as they do in a running Nomad.
func (l Locations) FindAgain() Locations {
	next := Locate(l.flags, l.getenv)
	next.Schema = l.Schema
	next.Providers = l.Providers
	if next.guessed && !l.guessed {
		next.Nomad = l.Nomad
		next.guessed = false
		next.decide()
	}
	return next
}

func (l *Locations) readNomad() {
	l.NomadPaths = l.namedNomadPaths()
	if len(l.NomadPaths) == 0 {
		l.NomadPaths = []string{nomadconfig.DefaultPath}
		_, err := os.Stat(nomadconfig.DefaultPath)
		if errors.Is(err, fs.ErrNotExist) {
			return // the host may well run another runtime
		}
	}
	l.Nomad, l.NomadFaults = nomadconfig.Load(l.NomadPaths)
	l.guessed = len(l.NomadFaults) > 0
}

func (l *Locations) decide() {
	l.NomadConflistDirs = l.namedConflistDirs()
	l.ConflistDirs = l.NomadConflistDirs
	if len(l.ConflistDirs) == 0 {
		own := cmp.Or(l.Nomad.CNIConfigDir, defaultConflistDir)
		l.NomadConflistDirs = []string{own}
		l.ConflistDirs = slices.Compact([]string{own, sharedDir})
	}

	l.PluginDirs = config.PluginPath(l.getenv)
	if !l.namesPluginDirs() && len(l.Nomad.CNIPath) > 0 {
		l.PluginDirs = l.Nomad.CNIPath
	}

	named := docker.Socket(strings.TrimPrefix(l.flags.DockerSocket, "unix://"))
	l.Docker = cmp.Or(named, socketOf(l.Nomad.DockerEndpoint), socketOf(l.getenv("DOCKER_HOST")), docker.DefaultSocket)
}

// socketOf returns "" unless endpoint is a Unix socket's URL.
func socketOf(endpoint string) docker.Socket {
	path, isUnix := strings.CutPrefix(endpoint, "unix://")
	if !isUnix {
		return ""
	}
	return cmp.Or(docker.Socket(path), docker.DefaultSocket)
}

func (l Locations) namedNomadPaths() []string {
	if len(l.flags.NomadConfig) > 0 {
		return l.flags.NomadConfig
	}
	return splitList(l.getenv(nomadConfigVariable))
}

func (l Locations) namedConflistDirs() []string {
	if len(l.flags.ConfigDirs) > 0 {
		return l.flags.ConfigDirs
	}
	return splitList(l.getenv("NETCONFPATH"))
}

func (l Locations) namesPluginDirs() bool { return l.getenv("CNI_PATH") != "" }

func splitList(list string) []string {
	return slices.DeleteFunc(filepath.SplitList(list), func(path string) bool { return path == "" })
}

// OnlyOtherRuntimesRead reports whether dir is the other runtimes' directory, and not Nomad's too.
func (l Locations) OnlyOtherRuntimesRead(dir string) bool {
	return dir == sharedDir && dir != l.Nomad.CNIConfigDir
}

// DockerIsGuessed reports whether Nomad's jobs may run on another daemon than Docker.
func (l Locations) DockerIsGuessed() bool { return l.guessed && l.flags.DockerSocket == "" }

// RequireConflistDirs fails if ConflistDirs is a guess.
func (l Locations) RequireConflistDirs() error {
	if len(l.namedConflistDirs()) > 0 {
		return nil
	}
	return l.RequireNomad("cni_config_dir")
}

// RequirePluginDirs fails if PluginDirs is a guess.
func (l Locations) RequirePluginDirs() error {
	if l.namesPluginDirs() {
		return nil
	}
	return l.RequireNomad("cni_path")
}

// RequireNomad fails if Nomad is a guess. key names the setting that the caller needs.
func (l Locations) RequireNomad(key string) error {
	if !l.guessed {
		return nil
	}
	return fmt.Errorf("cannot tell Nomad's %s: %w", key, l.NomadFaults[0])
}

// Warnings returns a line for each of NomadFaults.
func (l Locations) Warnings() []string {
	var lines []string
	for _, fault := range l.NomadFaults {
		lines = append(lines, "cannot read Nomad's configuration: "+fault.Error())
	}
	return lines
}
