package config

import (
	"errors"
	"path/filepath"
	"strings"
	"unicode/utf8"

	"github.com/containernetworking/cni/pkg/utils"

	"nomad-bridge-cni/internal/model/cnierr"
)

// DefaultPluginPath is Nomad's default cni_path, which is searched when there is no CNI_PATH.
func DefaultPluginPath() []string { return []string{"/opt/cni/bin", "/usr/libexec/cni"} }

// Command is a value of CNI_COMMAND.
type Command string

// The commands of the CNI specification.
const (
	Add     Command = "ADD"
	Del     Command = "DEL"
	Check   Command = "CHECK"
	Status  Command = "STATUS"
	GC      Command = "GC"
	Version Command = "VERSION"
)

// Call is what a runtime passes in the environment.
type Call struct {
	Command Command
	// ContainerID is safe in paths and rules; see SafeID.
	ContainerID string
	Netns       string
	IfName      string
	Args        Args
	Path        []string
	// Reattach is nil for a call that the runtime makes.
	Reattach *Reattach
}

// ParseCall reads the CNI variables. After an error, the Call has all but its ContainerID.
func ParseCall(getenv func(string) string) (Call, error) {
	c := Call{
		Command:  Command(getenv("CNI_COMMAND")),
		Netns:    getenv("CNI_NETNS"),
		IfName:   getenv("CNI_IFNAME"),
		Args:     Args(getenv("CNI_ARGS")),
		Path:     PluginPath(getenv),
		Reattach: ParseReattach(getenv),
	}
	var required []string
	switch c.Command {
	case Status, GC, Version:
		return c, nil
	case Del:
		required = []string{"CNI_CONTAINERID", "CNI_IFNAME"}
	case Add, Check:
		required = []string{"CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"}
	default:
		return c, cnierr.Environment.Errorf("CNI_COMMAND: %.60q is unknown; use ADD, DEL, CHECK, STATUS, GC or VERSION", c.Command)
	}
	for _, name := range required {
		if getenv(name) == "" {
			return c, cnierr.Environment.Errorf("%s is not set; %s needs it", name, c.Command)
		}
	}
	if err := c.checkIfName(); err != nil {
		return c, err
	}
	c.ContainerID = SafeID(getenv("CNI_CONTAINERID"))
	return c, nil
}

func (c Call) checkIfName() error {
	if err := utils.ValidateInterfaceName(c.IfName); err != nil {
		return cnierr.Environment.Errorf("CNI_IFNAME: %.60q: %s; use a name like eth0", c.IfName, err.Msg)
	}
	if c.Command == Del {
		return nil // a runtime follows a refused ADD with a DEL, which must not be refused too
	}
	if cause := unusableName(c.IfName); cause != "" {
		return cnierr.Environment.Errorf("CNI_IFNAME: %q: %s; %w", c.IfName, cause, ErrUnusableName)
	}
	return nil
}

// ErrUnusableName ends the error for an interface name that only we refuse.
var ErrUnusableName = errors.New("use a name like eth0")

// unusableName says why an interface cannot have a name that the CNI library accepts. It returns ""
// for a usable name.
func unusableName(name string) (cause string) {
	switch {
	case strings.Contains(name, "%"):
		return "the kernel takes a name with % for a pattern, and chooses another"
	case !utf8.ValidString(name):
		return "it is not UTF-8, so JSON would give it another spelling"
	case strings.Contains(name, "\xa0"):
		return "the kernel takes its byte 0xa0 for a space"
	case name == "all" || name == "default":
		return "the kernel keeps that name for sysctls"
	}
	return ""
}

// PluginPath returns the directories in which to look for plugins. They are absolute, since a record
// stores them and its DEL may have another working directory.
func PluginPath(getenv func(string) string) []string {
	dirs := filepath.SplitList(getenv("CNI_PATH"))
	if len(dirs) == 0 {
		return DefaultPluginPath()
	}
	for i, dir := range dirs {
		if dir == "" {
			continue
		}
		if abs, err := filepath.Abs(dir); err == nil {
			dirs[i] = abs
		}
	}
	return dirs
}
