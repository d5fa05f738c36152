package conflist

import (
	"fmt"
	"os"

	"github.com/spf13/pflag"

	"nomad-bridge-cni/internal/host/docker"
	"nomad-bridge-cni/internal/nomad/nomadconfig"
)

// LocationFlags holds what the operator has named on the command line.
type LocationFlags struct {
	NomadConfig  []string
	ConfigDirs   []string
	DockerSocket string
}

// AddNomadConfig adds --nomad-config to a command's flags.
func (f *LocationFlags) AddNomadConfig(set *pflag.FlagSet) {
	set.StringArrayVar(&f.NomadConfig, "nomad-config", nil,
		"read Nomad's configuration from the file or directory at `PATH`; repeat it as Nomad's -config (default "+
			nomadConfigVariable+", else "+nomadconfig.DefaultPath+")")
}

// AddConfigDir adds --config-dir to a command's flags.
func (f *LocationFlags) AddConfigDir(set *pflag.FlagSet) {
	set.StringArrayVar(&f.ConfigDirs, "config-dir", nil,
		"read conflists from `DIR`; may be repeated (default NETCONFPATH, else Nomad's cni_config_dir and "+sharedDir+")")
}

// AddDockerSocket adds --docker-socket to a command's flags.
func (f *LocationFlags) AddDockerSocket(set *pflag.FlagSet) {
	set.StringVar(&f.DockerSocket, "docker-socket", "",
		"ask Docker at this `PATH` (default the endpoint of Nomad's Docker driver, else DOCKER_HOST, else "+
			string(docker.DefaultSocket)+")")
}

// Check refuses a configuration path or a conflist directory that does not exist.
func (f *LocationFlags) Check() error {
	for _, path := range f.NomadConfig {
		_, err := os.Stat(path)
		if err != nil {
			return fmt.Errorf("--nomad-config: %w; give what Nomad gets as -config", err)
		}
	}
	for _, dir := range f.ConfigDirs {
		info, err := os.Stat(dir)
		if err != nil || !info.IsDir() {
			return fmt.Errorf("--config-dir: %s is not a directory; give the one that holds the conflists", dir)
		}
	}
	return nil
}
