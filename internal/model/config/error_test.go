package config_test

import (
	"errors"
	"fmt"
	"testing"

	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

func TestErrorParts(t *testing.T) {
	full := config.Faultf("mtu", "%d is low", 5).Fixf("use %d", 68)
	for _, c := range []struct {
		err                          error
		code                         cnierr.Code
		message, field, problem, fix string
	}{
		{full, cnierr.Config, "mtu: 5 is low; use 68", "mtu", "mtu: 5 is low", "use 68"},
		{fmt.Errorf("a: %w", full), cnierr.Config, "a: mtu: 5 is low; use 68", "mtu", "mtu: 5 is low", "use 68"},
		{cnierr.Version.Wrap(full), cnierr.Version, "mtu: 5 is low; use 68", "mtu", "mtu: 5 is low", "use 68"},
		{config.Faultf("a: b", "c; d"), cnierr.Config, "a: b: c; d", "a: b", "a: b: c; d", ""},
		{config.Faultf("", "too\nlarge").Fixf("cut it"), cnierr.Config, "too\nlarge; cut it", "", "too; large", "cut it"},
		{errors.New("a: b; c"), cnierr.Host, "a: b; c", "", "a: b; c", ""},
	} {
		fault := config.FaultOf(c.err)
		if cnierr.CodeOf(c.err) != c.code || c.err.Error() != c.message || fault.Field != c.field || fault.Problem() != c.problem || fault.Fix != c.fix {
			t.Errorf("%q: got code %d and %+v", c.message, cnierr.CodeOf(c.err), *fault)
		}
	}
}
