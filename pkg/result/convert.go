package result

import (
	"encoding/json"
	"fmt"
	"slices"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"
)

// Decode reads a result of any specification version from 0.3.0 on. They differ
// only in fields that are optional or implied, so the declared version, which
// plugins sometimes omit, is not needed.
func Decode(data []byte) (*current.Result, error) {
	r := &current.Result{}
	if err := json.Unmarshal(data, r); err != nil {
		return nil, fmt.Errorf("decode result: %w", err)
	}
	r.CNIVersion = current.ImplementedSpecVersion
	// A null in any of the lists makes the CNI library's conversions panic, and it
	// writes a missing address as "<nil>", which no reader accepts.
	r.IPs = slices.DeleteFunc(r.IPs, func(ip *current.IPConfig) bool { return ip == nil || ip.Address.IP == nil })
	r.Routes = slices.DeleteFunc(r.Routes, func(route *types.Route) bool { return route == nil || route.Dst.IP == nil })
	for i := range r.Interfaces {
		if r.Interfaces[i] == nil {
			return nil, fmt.Errorf("decode result: interfaces[%d] is null", i)
		}
	}
	return r, nil
}

// Encode writes r in the given specification version.
func Encode(r *current.Result, version string) ([]byte, error) {
	clone := *r // a conversion within 1.x sets the version in place
	converted, err := clone.GetAsVersion(version)
	if err != nil {
		return nil, fmt.Errorf("convert result to %s: %w", version, err)
	}
	return json.Marshal(converted)
}
