package nomadconfig

import (
	"cmp"
	"math"
	"path/filepath"
	"strings"
)

// DefaultPath is where Nomad's packages keep the agent's configuration.
const DefaultPath = "/etc/nomad.d"

// Config is what the files say together. A setting that none of them makes is empty.
type Config struct {
	// CNIPath and CNIConfigDir are absolute and clean.
	CNIPath      []string
	CNIConfigDir string
	// AllocDir has a directory for each of the client's allocations. It is absolute and clean.
	AllocDir string
	// These describe the network of mode = "bridge" jobs.
	BridgeName, BridgeSubnet, BridgeSubnetIPv6 string
	// NetworkInterface is a link's name, or a go-sockaddr template that is not expanded.
	NetworkInterface string
	Advertise        Advertise
	// NetworkSpeed is in Mbit/s.
	NetworkSpeed int
	// MinDynamicPort and MaxDynamicPort are as they were written. See DynamicPorts.
	MinDynamicPort, MaxDynamicPort int
	// DockerEndpoint is a URL, such as unix:///var/run/docker.sock.
	DockerEndpoint string
}

// DynamicPorts returns the range from which the client's allocations get their ports. If the settings
// make no range, Nomad does not start, and this is its default.
func (c Config) DynamicPorts() (first, last uint16) {
	const defaultMin, defaultMax = 20000, 32000
	low := cmp.Or(c.MinDynamicPort, defaultMin)
	high := min(cmp.Or(c.MaxDynamicPort, defaultMax), math.MaxUint16)
	if low < 1 || low > high {
		return defaultMin, defaultMax
	}
	return uint16(low), uint16(high)
}

// Load reads paths in order, as Nomad reads its -config arguments. Each is a file or a
// directory. A file with a fault is left out, and the others still count.
func Load(paths []string) (Config, []*FileError) {
	var merged settings
	var faults []*FileError
	for _, path := range paths {
		files, err := filesAt(path)
		if err != nil {
			faults = append(faults, unreadable(path, err))
		}
		for _, file := range files {
			own, fault := loadFile(file)
			if fault != nil {
				faults = append(faults, fault)
				continue
			}
			merged = merged.overriddenBy(own)
		}
	}
	return merged.config(), faults
}

func loadFile(path string) (settings, *FileError) {
	text, err := readFile(path)
	if err != nil {
		return settings{}, unreadable(path, err)
	}
	s, err := parse(text)
	if err != nil {
		return settings{}, unparsable(path, text, err)
	}
	return s, nil
}

// settings are the values of one file, or of several, as they were written.
type settings struct {
	dataDir, allocDir                          string
	cniPath, cniConfigDir                      string
	bridgeName, bridgeSubnet, bridgeSubnetIPv6 string
	networkInterface                           string
	networkSpeed                               int
	minDynamicPort, maxDynamicPort             int
	advertise                                  Advertise
	// dockerOption is "docker.endpoint" in the client's options, or nil.
	dockerOption *string
	// dockerPlugin is nil unless the Docker plugin has a config block.
	dockerPlugin *pluginConfig
}

// pluginConfig is the config block of the Docker plugin.
type pluginConfig struct {
	endpoint string
	hasKeys  bool
}

// overriddenBy merges a later file into s. An empty value changes nothing, and a plugin's
// config block is replaced as a whole.
func (s settings) overriddenBy(later settings) settings {
	s.dataDir = cmp.Or(later.dataDir, s.dataDir)
	s.allocDir = cmp.Or(later.allocDir, s.allocDir)
	s.cniPath = cmp.Or(later.cniPath, s.cniPath)
	s.cniConfigDir = cmp.Or(later.cniConfigDir, s.cniConfigDir)
	s.bridgeName = cmp.Or(later.bridgeName, s.bridgeName)
	s.bridgeSubnet = cmp.Or(later.bridgeSubnet, s.bridgeSubnet)
	s.bridgeSubnetIPv6 = cmp.Or(later.bridgeSubnetIPv6, s.bridgeSubnetIPv6)
	s.networkInterface = cmp.Or(later.networkInterface, s.networkInterface)
	s.networkSpeed = cmp.Or(later.networkSpeed, s.networkSpeed)
	s.minDynamicPort = cmp.Or(later.minDynamicPort, s.minDynamicPort)
	s.maxDynamicPort = cmp.Or(later.maxDynamicPort, s.maxDynamicPort)
	s.advertise = s.advertise.overriddenBy(later.advertise)
	s.dockerOption = cmp.Or(later.dockerOption, s.dockerOption)
	replacesPlugin := later.dockerPlugin != nil && later.dockerPlugin.hasKeys
	if replacesPlugin || s.dockerPlugin == nil {
		s.dockerPlugin = later.dockerPlugin
	}
	return s
}

func (s settings) config() Config {
	c := Config{
		BridgeName:       s.bridgeName,
		BridgeSubnet:     s.bridgeSubnet,
		BridgeSubnetIPv6: s.bridgeSubnetIPv6,
		NetworkInterface: strings.TrimSpace(s.networkInterface),
		NetworkSpeed:     s.networkSpeed,
		MinDynamicPort:   s.minDynamicPort,
		MaxDynamicPort:   s.maxDynamicPort,
		Advertise:        s.advertise,
	}
	for _, dir := range filepath.SplitList(s.cniPath) {
		if dir != "" {
			c.CNIPath = append(c.CNIPath, absolute(dir))
		}
	}
	if s.cniConfigDir != "" {
		c.CNIConfigDir = absolute(s.cniConfigDir)
	}
	if s.allocDir != "" {
		c.AllocDir = absolute(s.allocDir)
	} else if s.dataDir != "" {
		c.AllocDir = filepath.Join(absolute(s.dataDir), "alloc")
	}
	// Nomad ignores the Docker driver's options once the plugin has a config block.
	if s.dockerPlugin != nil {
		c.DockerEndpoint = s.dockerPlugin.endpoint
	} else if s.dockerOption != nil {
		c.DockerEndpoint = *s.dockerOption
	}
	return c
}

// absolute resolves dir as a Nomad under systemd does, whose working directory is the root.
func absolute(dir string) string { return filepath.Join("/", dir) }
