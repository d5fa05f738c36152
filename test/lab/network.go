package lab

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"github.com/containernetworking/cni/libcni"
	"github.com/containernetworking/cni/pkg/invoke"
	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
	"github.com/containernetworking/cni/pkg/version"
)

// ConfDir is where conflists are written, for cnitool and the operator commands.
const ConfDir = "/run/lab/net.d"

// Network is a conflist, called through libcni as a runtime would.
type Network struct {
	h    *Host
	List *libcni.NetworkConfigList
	// File is where the conflist was written.
	File string
}

type object = map[string]json.RawMessage

// Network makes a network of our plugin alone. keys are JSON members to add to its
// entry, such as `"subnets": ["10.1.0.0/24"]`.
func (h *Host) Network(name string, keys ...string) *Network {
	h.T.Helper()
	entry := append([]string{`"type": "nomad-bridge-cni", "capabilities": {"portMappings": true}`}, keys...)
	return h.Conflist(fmt.Sprintf(`{"cniVersion": "1.0.0", "name": %q, "plugins": [{%s}]}`, name, strings.Join(entry, ", ")))
}

// Shipped loads an example from conflist/.
func (h *Host) Shipped(name string) *Network {
	h.T.Helper()
	data, err := os.ReadFile(filepath.Join(Root(), "conflist", name+".conflist"))
	h.Must(err)
	return h.Conflist(string(data))
}

// Wrap moves a stock conflist's plugins, unchanged, under delegates.
func (h *Host) Wrap(stock string, keys ...string) *Network {
	h.T.Helper()
	var list object
	h.Must(json.Unmarshal([]byte(stock), &list))
	entry := append([]string{`"type": "nomad-bridge-cni", "capabilities": {"portMappings": true, "bandwidth": true}`,
		`"delegates": ` + string(list["plugins"])}, keys...)
	list["plugins"] = json.RawMessage("[{" + strings.Join(entry, ", ") + "}]")
	return h.Conflist(string(h.JSON(list)))
}

// Conflist loads any conflist. Our entry gets the host's backend unless it names one.
func (h *Host) Conflist(text string) *Network {
	h.T.Helper()
	var list object
	var plugins []object
	h.Must(json.Unmarshal([]byte(text), &list))
	h.Must(json.Unmarshal(list["plugins"], &plugins))
	for _, plugin := range plugins {
		if _, set := plugin["backend"]; !set && string(plugin["type"]) == `"nomad-bridge-cni"` && h.Firewall == NFTables {
			plugin["backend"] = json.RawMessage(`"nftables"`)
		}
	}
	entries, err := json.Marshal(plugins)
	h.Must(err)
	list["plugins"] = entries
	n := &Network{h: h}
	n.List, err = libcni.NetworkConfFromBytes(h.JSON(list))
	h.Must(err)
	n.File = filepath.Join(ConfDir, n.List.Name+".conflist")
	h.Write(n.File, string(n.List.Bytes), 0o644)
	return n
}

// JSON encodes an object.
func (h *Host) JSON(o map[string]json.RawMessage) []byte {
	data, err := json.Marshal(o)
	h.Must(err)
	return data
}

func (n *Network) runtime() *libcni.CNIConfig {
	return libcni.NewCNIConfig(n.h.Path, &invoke.DefaultExec{RawExec: &invoke.RawExec{}, PluginDecoder: version.PluginDecoder{}})
}

func (c *Container) capabilities() object {
	capabilities := object{}
	if len(c.Mappings) > 0 {
		mappings, err := json.Marshal(c.Mappings)
		c.h.Must(err)
		capabilities["portMappings"] = mappings
	}
	for name, value := range c.Capabilities {
		capabilities[name] = json.RawMessage(value)
	}
	return capabilities
}

func (c *Container) conf() *libcni.RuntimeConf {
	conf := &libcni.RuntimeConf{ContainerID: c.ID, NetNS: c.File, IfName: c.IfName, Args: c.Args}
	c.h.Must(json.Unmarshal(c.h.JSON(c.capabilities()), &conf.CapabilityArgs))
	return conf
}

// TryAdd sends ADD, and on success sets c.Result.
func (n *Network) TryAdd(c *Container) error {
	res, err := n.runtime().AddNetworkList(n.h.T.Context(), n.List, c.conf())
	if err == nil {
		c.Result, err = current.NewResultFromResult(res)
	}
	return err
}

// TryDel sends DEL.
func (n *Network) TryDel(c *Container) error {
	return n.runtime().DelNetworkList(n.h.T.Context(), n.List, c.conf())
}

// TryCheck sends CHECK.
func (n *Network) TryCheck(c *Container) error {
	return n.runtime().CheckNetworkList(n.h.T.Context(), n.List, c.conf())
}

// Add is TryAdd that must succeed. It returns c.
func (n *Network) Add(c *Container) *Container {
	n.h.T.Helper()
	n.h.Must(n.TryAdd(c))
	return c
}

// Del is TryDel that must succeed.
func (n *Network) Del(containers ...*Container) {
	n.h.T.Helper()
	for _, c := range containers {
		n.h.Must(n.TryDel(c))
	}
}

// Check is TryCheck that must succeed.
func (n *Network) Check(c *Container) {
	n.h.T.Helper()
	n.h.Must(n.TryCheck(c))
}

// Call is one run of a plugin, for input that no runtime library would send.
type Call struct {
	h *Host
	// Program is the plugin's path.
	Program string
	Env     map[string]string
	Config  map[string]json.RawMessage
}

// Call prepares a command for the conflist's first plugin, without a prevResult.
// c may be nil.
func (n *Network) Call(command string, c *Container) *Call {
	call := &Call{h: n.h, Program: Binary(), Env: map[string]string{"CNI_COMMAND": command, "CNI_PATH": strings.Join(n.h.Path, ":")}}
	n.h.Must(json.Unmarshal(n.List.Plugins[0].Bytes, &call.Config))
	call.Set("name", `"`+n.List.Name+`"`).Set("cniVersion", `"`+n.List.CNIVersion+`"`)
	if c != nil {
		call.Config["runtimeConfig"] = n.h.JSON(c.capabilities())
		var args []string
		for _, pair := range c.Args {
			args = append(args, pair[0]+"="+pair[1])
		}
		call.Env["CNI_CONTAINERID"], call.Env["CNI_NETNS"], call.Env["CNI_IFNAME"] = c.ID, c.File, c.IfName
		call.Env["CNI_ARGS"] = strings.Join(args, ";")
	}
	return call
}

// Set replaces a key of the configuration with JSON text.
func (c *Call) Set(key, value string) *Call {
	c.Config[key] = json.RawMessage(value)
	return c
}

// Setenv replaces a variable.
func (c *Call) Setenv(name, value string) *Call {
	c.Env[name] = value
	return c
}

// Cmd returns the process, not yet started.
func (c *Call) Cmd() *exec.Cmd {
	cmd := exec.CommandContext(c.h.T.Context(), c.Program)
	cmd.Stdin, cmd.Env = bytes.NewReader(c.h.JSON(c.Config)), os.Environ()
	for name, value := range c.Env {
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	return cmd
}

// Run runs the call. A CNI error is returned as a *types.Error.
func (c *Call) Run() ([]byte, error) { return Output(c.Cmd()) }

// Must runs a call that must succeed, and returns its output.
func (c *Call) Must() []byte {
	c.h.T.Helper()
	out, err := c.Run()
	c.h.Must(err)
	return out
}

// Output runs a plugin's process as Call.Run does.
func Output(cmd *exec.Cmd) ([]byte, error) {
	out, err := cmd.Output()
	if reported := (&types.Error{}); err != nil && json.Unmarshal(out, reported) == nil {
		return out, reported
	}
	return out, err
}

// Refused fails the test unless err is a CNI error with this code that contains
// each of the phrases.
func (h *Host) Refused(err error, code uint, phrases ...string) {
	h.T.Helper()
	reported, ok := errors.AsType[*types.Error](err)
	if !ok {
		h.T.Errorf("got %v, want CNI error %d with %q", err, code, phrases)
		return
	}
	if reported.Code != code {
		h.T.Errorf("got code %d, want %d: %v", reported.Code, code, err)
	}
	for _, phrase := range phrases {
		if !strings.Contains(reported.Error(), phrase) {
			h.T.Errorf("the error lacks %q: %v", phrase, err)
		}
	}
}
