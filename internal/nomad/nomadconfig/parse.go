package nomadconfig

import (
	"fmt"

	"github.com/hashicorp/hcl"
	"github.com/hashicorp/hcl/hcl/ast"
	"github.com/hashicorp/hcl/hcl/parser"
)

// parse takes the settings from a file in HCL 1 or JSON. It does not judge the other keys,
// which differ between Nomad's releases.
func parse(text []byte) (s settings, err error) {
	// The library panics on some malformed strings, such as "\777".
	defer func() {
		cause := recover()
		if cause != nil {
			err = fmt.Errorf("%v", cause)
		}
	}()
	file, err := hcl.ParseBytes(text)
	if err != nil {
		return s, err
	}
	top := block{file.Node.(*ast.ObjectList)}
	err = top.decodeOnce("data_dir", "a string", &s.dataDir)
	if err != nil {
		return s, err
	}
	clients, err := top.blocks("client")
	if err != nil {
		return s, err
	}
	for _, client := range clients {
		err = s.readClient(client)
		if err != nil {
			return s, err
		}
	}
	s.advertise, err = readAdvertise(top)
	if err != nil {
		return s, err
	}
	s.dockerPlugin, err = readDockerPlugin(top)
	return s, err
}

func (s *settings) readClient(client block) error {
	for _, field := range []struct {
		key   string
		value *string
	}{
		{"alloc_dir", &s.allocDir},
		{"cni_path", &s.cniPath},
		{"cni_config_dir", &s.cniConfigDir},
		{"bridge_network_name", &s.bridgeName},
		{"bridge_network_subnet", &s.bridgeSubnet},
		{"bridge_network_subnet_ipv6", &s.bridgeSubnetIPv6},
		{"network_interface", &s.networkInterface},
	} {
		err := client.decodeOnce(field.key, "a string", field.value)
		if err != nil {
			return err
		}
	}
	for _, field := range []struct {
		key   string
		value *int
	}{
		{"network_speed", &s.networkSpeed},
		{"min_dynamic_port", &s.minDynamicPort},
		{"max_dynamic_port", &s.maxDynamicPort},
	} {
		err := client.decodeOnce(field.key, "a whole number", field.value)
		if err != nil {
			return err
		}
	}
	optionBlocks, err := client.blocks("options")
	if err != nil {
		return err
	}
	for _, options := range optionBlocks {
		err = options.decode("docker.endpoint", "a string", &s.dockerOption)
		if err != nil {
			return err
		}
	}
	return nil
}

// readDockerPlugin returns nil unless the file's last plugin "docker" block has a config block.
func readDockerPlugin(top block) (*pluginConfig, error) {
	plugins, err := top.blocks("plugin")
	if err != nil {
		return nil, err
	}
	var configs []block
	for _, plugin := range plugins {
		dockers, err := plugin.blocks("docker")
		if err != nil {
			return nil, err
		}
		for _, docker := range dockers {
			configs, err = docker.blocks("config")
			if err != nil {
				return nil, err
			}
		}
	}
	if len(configs) == 0 {
		return nil, nil
	}
	merged := &pluginConfig{}
	for _, config := range configs {
		merged.hasKeys = merged.hasKeys || len(config.Items) > 0
		err = config.decode("endpoint", "a string", &merged.endpoint)
		if err != nil {
			return nil, err
		}
	}
	return merged, nil
}

// block is the content of a file, or of one pair of braces.
type block struct{ *ast.ObjectList }

// blocks returns the blocks of a name that are directly in b. A label counts as one more
// level, so `a "b" {}` gives the same as `a { b {} }` and as their JSON.
func (b block) blocks(name string) ([]block, error) {
	var found []block
	for _, item := range b.Filter(name).Items {
		object, isObject := item.Val.(*ast.ObjectType)
		list, isList := item.Val.(*ast.ListType)
		switch {
		case len(item.Keys) > 0:
			found = append(found, block{&ast.ObjectList{Items: []*ast.ObjectItem{item}}})
		case isObject:
			found = append(found, block{object.List})
		case isList:
			for _, element := range list.List {
				object, isObject = element.(*ast.ObjectType)
				if !isObject {
					return nil, faultAt(item, "%s must be a block", name)
				}
				found = append(found, block{object.List})
			}
		default:
			return nil, faultAt(item, "%s must be a block", name)
		}
	}
	return found, nil
}

// decode stores the last value of key in out, and leaves out alone if there is none. kind
// says in words what out can hold.
func (b block) decode(key, kind string, out any) error {
	for _, item := range b.Filter(key).Items {
		err := hcl.DecodeObject(out, item.Val)
		if err != nil {
			return faultAt(item, "%s must be %s", key, kind)
		}
	}
	return nil
}

// decodeOnce is decode for a key that Nomad refuses to find twice in one block.
func (b block) decodeOnce(key, kind string, out any) error {
	items := b.Filter(key).Items
	if len(items) > 1 {
		return faultAt(items[1], "%s is set twice in one block", key)
	}
	return b.decode(key, kind, out)
}

func faultAt(item *ast.ObjectItem, format string, args ...any) error {
	// In JSON only the colon has a position, and an HCL block has no equals sign.
	position := item.Assign
	if !position.IsValid() {
		position = item.Val.Pos()
	}
	return &parser.PosError{Pos: position, Err: fmt.Errorf(format, args...)}
}
