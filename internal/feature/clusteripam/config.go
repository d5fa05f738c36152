package clusteripam

import (
	"cmp"
	"encoding/json"
	"errors"
	"path/filepath"
	"strings"
	"time"

	"github.com/containernetworking/cni/pkg/utils"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad"
)

// PluginName is the plugin's binary and its ipam.type.
const PluginName = "nomad-cluster-ipam"

// defaultTimeout outlasts most elections of a new leader.
const defaultTimeout = 5 * time.Second

// Config is the part of an interface plugin's configuration that every command
// needs. The ranges are read apart, so that a fault in them cannot fail a DEL.
type Config struct {
	Network string
	Journal Journal
	Nomad   nomad.Config

	link  linkConfig
	input []byte
	// mistyped is a key of the wrong type. Like any other fault, it must not fail a DEL.
	mistyped error
}

// ParseConfig reads an interface plugin's configuration.
func ParseConfig(input []byte) (*Config, error) {
	var doc struct {
		Name string `json:"name"`
		IPAM struct {
			nomad.Config
			DataDir string `json:"dataDir"`
		} `json:"ipam"`
	}
	mistyped := json.Unmarshal(input, &doc)
	if _, partly := errors.AsType[*json.UnmarshalTypeError](mistyped); mistyped != nil && !partly {
		return nil, cnierr.Decode.Errorf("read the configuration: %w", mistyped)
	}
	if err := utils.ValidateNetworkName(doc.Name); err != nil {
		return nil, cnierr.Config.Errorf("name: %s; use letters, digits, dots, dashes and underscores", err.Msg)
	}
	// host-local would take files in <dataDir>/<name> for its own.
	dir := filepath.Join(cmp.Or(doc.IPAM.DataDir, config.DataDir), doc.Name+"@cluster")
	c := &Config{Network: doc.Name, Journal: Journal(dir), Nomad: doc.IPAM.Config, input: input, mistyped: explain(mistyped)}
	c.mistyped = cmp.Or(c.mistyped, explain(json.Unmarshal(input, &c.link)))
	c.Nomad.Namespace = cmp.Or(c.Nomad.Namespace, "default")
	if c.Nomad.TLS != (nomad.TLS{}) {
		c.Nomad.Address = cmp.Or(c.Nomad.Address, "https://127.0.0.1:4646")
	}
	c.Nomad.Address = cmp.Or(c.Nomad.Address, "http://127.0.0.1:4646")
	return c, nil
}

// explain describes an error of json.Unmarshal by the conflist's keys, not by Go's types.
func explain(err error) error {
	if err == nil {
		return nil
	}
	if mistyped, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		key := strings.Replace(mistyped.Field, ".Config.", ".", 1) // the embedded nomad.Config
		return cnierr.Config.Errorf("%s: a JSON %s is the wrong type here; docs/cluster-ipam.md describes the keys", key, mistyped.Value)
	}
	return cnierr.Config.Errorf("ipam: %w", err)
}

func (c *Config) checkConnection() error {
	if c.mistyped != nil {
		return c.mistyped
	}
	return c.Nomad.CheckAddress()
}
