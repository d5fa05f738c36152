package config

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"path/filepath"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/containernetworking/cni/pkg/utils"

	"nomad-bridge-cni/internal/model"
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

// ParseCall reads the CNI variables.
func ParseCall(getenv func(string) string) (Call, error) {
	c := Call{
		Command: Command(getenv("CNI_COMMAND")),
		Netns:   getenv("CNI_NETNS"),
		IfName:  getenv("CNI_IFNAME"),
		Args:    Args(getenv("CNI_ARGS")),
		Path:    PluginPath(getenv),

		Reattach: ParseReattach(getenv),
	}
	required := []string{"CNI_CONTAINERID", "CNI_IFNAME", "CNI_NETNS"}
	switch c.Command {
	case Status, GC, Version:
		return c, nil
	case Del:
		required = required[:2]
	case Add, Check:
	default:
		return c, cnierr.Environment.Errorf("CNI_COMMAND: %.60q is unknown; use ADD, DEL, CHECK, STATUS, GC or VERSION", c.Command)
	}
	for _, name := range required {
		if getenv(name) == "" {
			return c, cnierr.Environment.Errorf("%s is not set; %s needs it", name, c.Command)
		}
	}
	if err := utils.ValidateInterfaceName(c.IfName); err != nil {
		return c, cnierr.Environment.Errorf("CNI_IFNAME: %.60q: %s; use a name like eth0", c.IfName, err.Msg)
	}
	// A runtime follows a refused ADD with a DEL, which must not be stuck.
	if cause := unusableName(c.IfName); cause != "" && c.Command != Del {
		return c, cnierr.Environment.Errorf("CNI_IFNAME: %q: %s; %w", c.IfName, cause, ErrUnusableName)
	}
	c.ContainerID = SafeID(getenv("CNI_CONTAINERID"))
	return c, nil
}

// ErrUnusableName ends the error for an interface name that only we refuse.
var ErrUnusableName = errors.New("use a name like eth0")

// unusableName says why a name that the CNI library accepts would not be that of
// the interface, or returns "".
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

// PluginPath returns the directories in which to look for plugins.
func PluginPath(getenv func(string) string) []string {
	dirs := filepath.SplitList(getenv("CNI_PATH"))
	if len(dirs) == 0 {
		return DefaultPluginPath()
	}
	for i, dir := range dirs {
		if abs, err := filepath.Abs(dir); err == nil && dir != "" {
			dirs[i] = abs // records outlive the working directory
		}
	}
	return dirs
}

// SafeID returns id, or a stable stand-in if stock plugins would refuse it or
// overflow a rule's comment with it.
func SafeID(id string) string {
	const longest = 128
	if isName(id, longest) {
		return id
	}
	sum := sha256.Sum256([]byte(id))
	return "id-" + hex.EncodeToString(sum[:16])
}

// Args is the text of CNI_ARGS: KEY=value pairs, separated by semicolons.
type Args string

// Get returns the value of key, or "".
func (a Args) Get(key string) string {
	for pair := range strings.SplitSeq(string(a), ";") {
		if value, ok := strings.CutPrefix(pair, key+"="); ok {
			return value
		}
	}
	return ""
}

// For returns the arguments to give a plugin, less the keys in omit.
//
// The CNI library rejects all arguments if one pair has no "=" or two, as a job
// named a=b causes, or if one key is unknown. Stock plugins have no use for such
// a pair. Others may, so they lose only Nomad's labels.
func (a Args) For(stock bool, omit ...string) string {
	var pairs []string
	for pair := range strings.SplitSeq(string(a), ";") {
		key, _, paired := strings.Cut(pair, "=")
		fatal := strings.Count(pair, "=") > 1 && (stock || strings.HasPrefix(key, "NOMAD_"))
		if paired && key != "" && !fatal && key != "IgnoreUnknown" && !slices.Contains(omit, key) {
			pairs = append(pairs, pair)
		}
	}
	if len(pairs) == 0 {
		return ""
	}
	return "IgnoreUnknown=true;" + strings.Join(pairs, ";")
}

// Job returns Nomad's labels, or none if a job may have forged one.
func (a Args) Job() model.Job {
	if a.RepeatedIdentity() != "" {
		return model.Job{}
	}
	return model.Job{Namespace: a.Get("NOMAD_NAMESPACE"), ID: a.Get("NOMAD_JOB_ID"), Group: a.Get("NOMAD_GROUP_NAME"), Alloc: a.Get("NOMAD_ALLOC_ID")}
}

// RepeatedIdentity returns a key of a job's identity that CNI_ARGS has more than once, or "".
// Nomad fills in a job's own arguments after it has checked them for semicolons, and sends all of
// them in no fixed order. So either value may be the job's own choice.
func (a Args) RepeatedIdentity() string {
	for _, key := range [...]string{"NOMAD_NAMESPACE", "NOMAD_JOB_ID", "NOMAD_GROUP_NAME"} {
		if strings.Count(";"+string(a), ";"+key+"=") > 1 {
			return key
		}
	}
	return ""
}
