# The only way in: port 8080 of every node. It knows the web tier by its name alone, so it never needs a reload.
job "proxy" {
  namespace = "shop"
  type      = "system"

  group "proxy" {
    network {
      mode = "cni/mesh"

      port "http" {
        static = 8080
      }
    }

    task "proxy" {
      driver = "docker"

      config {
        image = "busybox:1.37"
        init  = true
        args  = ["httpd", "-f", "-p", "8080", "-h", "/local"]
      }

      template {
        destination = "local/cgi-bin/index.cgi"
        perms       = "755"
        data        = <<-END
          #!/bin/sh
          page=$(wget -q -O - "http://web$REQUEST_URI") || { printf 'Status: 502\r\n\r\n'; exit; }
          printf 'Content-Type: text/plain\r\n\r\n'
          echo "$page"
        END
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
