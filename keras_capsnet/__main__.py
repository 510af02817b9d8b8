from keras_capsnet.cli import main

raise SystemExit(main())
